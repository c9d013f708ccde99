find_package(GTest REQUIRED)

if(MTIER_HAS_CUDA)
  add_subdirectory(fake_cuda)
  add_subdirectory(conformance)
endif()
add_subdirectory(common)
add_subdirectory(daemon)
add_subdirectory(client)
add_subdirectory(fuzz)
add_subdirectory(simulation)
if(MTIER_HAS_CUDA)
  add_subdirectory(kernels)
  add_subdirectory(production)
endif()

# What ctest needs, and no more.
add_custom_target(cxx_tests)
add_dependencies(cxx_tests client_inside_test client_test common_test daemon_test fuzzers simulation
                 wire_test)
if(MTIER_HAS_CUDA)
  add_dependencies(cxx_tests fake_cuda_test kernels_test)
endif()
