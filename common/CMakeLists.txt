add_library(mtier_common STATIC cgroups.cc checksums.cc failure.cc file_io.cc gpu_uuid.cc mapping.cc
                                places.cc random.cc sizes.cc text.cc threads.cc unix_socket.cc)
target_compile_definitions(mtier_common PUBLIC MTIER_VERSION="${PROJECT_VERSION}")
target_link_libraries(mtier_common PUBLIC fmt::fmt Threads::Threads ${CMAKE_DL_LIBS}
                                   PRIVATE PkgConfig::xxhash ${UNISTRING})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_source_files_properties(places.cc PROPERTIES COMPILE_DEFINITIONS MTIER_BIN_TO_LIB="${bin_to_lib}")

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  target_sources(mtier_common PRIVATE xxh3_avx2.cc)
  # Optimised and without sanitizers in every kind of build, as the library is.
  set_source_files_properties(xxh3_avx2.cc PROPERTIES COMPILE_OPTIONS "-mavx2;-O3;-fno-sanitize=all")
endif()

add_subdirectory(wire)

if(MTIER_HAS_CUDA)
  target_sources(mtier_common PRIVATE cuda/driver.cc)
  target_link_libraries(mtier_common PUBLIC mtier_cuda_headers)
endif()
