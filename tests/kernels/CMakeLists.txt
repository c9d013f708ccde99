add_executable(kernels_test cache_test.cc classifier_test.cc compile_test.cc coverage_test.cc
                            sides_test.cc)
target_link_libraries(kernels_test PRIVATE mtier_kernels_core fake_cuda GTest::gtest_main)
target_compile_definitions(kernels_test PRIVATE MTIER_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
# An RPATH, unlike a RUNPATH, wins over a real driver in LD_LIBRARY_PATH.
target_link_options(kernels_test PRIVATE "LINKER:--disable-new-dtags")
add_test(NAME kernels_test COMMAND kernels_test)
set_tests_properties(kernels_test PROPERTIES ENVIRONMENT XDG_CACHE_HOME=${CMAKE_BINARY_DIR}/cache)
