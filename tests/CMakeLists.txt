find_package(GTest REQUIRED)

if(MTIER_HAS_CUDA)
  add_subdirectory(fake_cuda)
  add_subdirectory(conformance)
endif()
add_subdirectory(common)
add_subdirectory(daemon)
add_subdirectory(client)
