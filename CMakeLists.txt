cmake_minimum_required(VERSION 3.22)
project(mtier VERSION 0.1.0 DESCRIPTION "A memory tier for GPU training" LANGUAGES C CXX)

option(MTIER_TESTS "Build the tests, examples and benchmarks" OFF)
option(MTIER_CUDA "Build GPU support if cuda.h is found" ON)
option(MTIER_UCX "Build the UCX plug-in if UCX is found" ON)
option(MTIER_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/lib)

include(GNUInstallDirs)
set(CMAKE_INSTALL_RPATH "$ORIGIN/../${CMAKE_INSTALL_LIBDIR}")

add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers
                    $<$<BOOL:${MTIER_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # false alarms on std::string, GCC bug 105329
endif()
add_link_options(-Wl,--as-needed)
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/Dependencies.cmake)

add_subdirectory(proto)
add_subdirectory(common)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(systemd)

if(MTIER_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(bench)
endif()
