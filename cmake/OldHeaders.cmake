# What the headers of glibc 2.28 lack, which the wheel is built against.
include(CheckCXXSymbolExists)

function(define_if_missing name value header)
  check_cxx_symbol_exists(${name} ${header} MTIER_HAS_${name})
  if(NOT MTIER_HAS_${name})
    add_compile_definitions(${name}=${value})
  endif()
endfunction()

# The same on x86-64 and aarch64. The code copes with a kernel that does not know them.
define_if_missing(MADV_POPULATE_READ 22 sys/mman.h)
define_if_missing(MADV_POPULATE_WRITE 23 sys/mman.h)
define_if_missing(SYS_pidfd_open 434 sys/syscall.h)

check_cxx_symbol_exists(pthread_cond_clockwait pthread.h MTIER_HAS_COND_CLOCKWAIT)
if(NOT MTIER_HAS_COND_CLOCKWAIT)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-include${PROJECT_SOURCE_DIR}/common/cond_clockwait.h>)
endif()
