add_executable(cuda_conformance
  basics.cc driver.cc exporter.cc host.cc main.cc sharing.cc streams.cc support.cc vmm.cc)
target_link_libraries(cuda_conformance PRIVATE
  mtier_cuda_headers Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(cuda_conformance PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
