cmake_minimum_required(VERSION 3.22)
project(mtier VERSION 0.1.0 DESCRIPTION "A memory tier for GPU training" LANGUAGES C CXX)

option(MTIER_TESTS "Build the tests, examples and benchmarks" OFF)
option(MTIER_CUDA "Build GPU support if cuda.h is found" ON)
option(MTIER_UCX "Build the UCX plug-in if UCX is found" ON)
option(MTIER_WERROR "Treat warnings as errors" OFF)
set(MTIER_SITE_PACKAGES "" CACHE PATH "Where PyTorch is, for the tests' simulated GPU")
set(MTIER_SANITIZE "" CACHE STRING "What -fsanitize is given, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# Headers take most of the time, so a target's files are compiled as one. Their private names must
# therefore differ. All go in one batch, so that leaving some out cannot bring others together.
option(CMAKE_UNITY_BUILD "Compile each target as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

include(GNUInstallDirs)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${MTIER_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # false alarms on std::string, GCC bug 105329
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_UNITY_BUILD)
  add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>) # it takes files for headers
endif()
add_link_options(-Wl,--as-needed)
if(MTIER_SANITIZE)
  add_compile_options(-fsanitize=${MTIER_SANITIZE} -fno-sanitize-recover=undefined -g1)
  add_compile_definitions(MTIER_SANITIZED)
  add_link_options(-fsanitize=${MTIER_SANITIZE})
  if(MTIER_SANITIZE MATCHES undefined)
    add_compile_options(-fno-sanitize=vptr) # it needs a pipe, and tests use up all descriptors
  endif()
endif()
include_directories(${PROJECT_SOURCE_DIR})

if(SKBUILD)
  include(cmake/Wheel.cmake)
endif()
include(cmake/Dependencies.cmake)
include(cmake/Embed.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(systemd)
if(Python_FOUND)
  add_subdirectory(python_client/native)
endif()

if(MTIER_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
