add_executable(common_test checksums_test.cc file_io_test.cc text_test.cc unix_socket_test.cc)
target_link_libraries(common_test PRIVATE mtier_common GTest::gtest_main)
add_test(NAME common_test COMMAND common_test)

add_executable(wire_peer wire_peer.cc)
target_link_libraries(wire_peer PRIVATE mtier_wire)

add_executable(wire_test address_test.cc frames_test.cc tls_test.cc wire_contract_test.cc
                         wire_support.cc)
target_link_libraries(wire_test PRIVATE mtier_wire GTest::gtest_main)
target_compile_definitions(wire_test PRIVATE WIRE_PEER="$<TARGET_FILE:wire_peer>")
add_dependencies(wire_test wire_peer)
add_test(NAME wire_test COMMAND wire_test)

if(MTIER_HAS_UCX)
  add_library(other_ucx_plugin MODULE other_ucx_plugin.cc)
  target_link_libraries(other_ucx_plugin PRIVATE mtier_common)
  set_target_properties(other_ucx_plugin PROPERTIES LIBRARY_OUTPUT_DIRECTORY .)
  target_sources(wire_test PRIVATE ucx_test.cc)
  target_compile_definitions(wire_test PRIVATE MTIER_HAS_UCX UCX_PLUGIN="$<TARGET_FILE:mtier_ucx>"
                                               OTHER_UCX_PLUGIN="$<TARGET_FILE:other_ucx_plugin>")
  add_dependencies(wire_test other_ucx_plugin)

  # What UCX does where there is RDMA.
  add_test(NAME wire_test_with_rendezvous COMMAND wire_test --gtest_filter=*WireContract*/Ucx)
  set_tests_properties(wire_test_with_rendezvous PROPERTIES ENVIRONMENT UCX_RNDV_THRESH=16K)
endif()
