add_executable(client_inside_test arena_history_test.cc arena_test.cc background_test.cc
                                 copy_pool_test.cc heap_test.cc manifest_test.cc staged_test.cc
                                 struct_sizes_test.cc)
target_link_libraries(client_inside_test PRIVATE mtier_client GTest::gtest_main)
add_test(NAME client_inside_test COMMAND client_inside_test)

# Through the public headers alone, against real daemons.
add_executable(client_test arguments_test.cc connection_test.cc contract_cast_test.cc
                           contract_test.cc process_test.cc share_test.cc support.cc)
target_link_libraries(client_test PRIVATE mtier mtier_common mtier_proto_lite GTest::gtest_main)
target_compile_definitions(client_test PRIVATE MTIER_BUILD_DIR="${CMAKE_BINARY_DIR}")
add_dependencies(client_test mtierd)
if(MTIER_HAS_UCX)
  target_compile_definitions(client_test PRIVATE MTIER_TEST_UCX)
endif()
if(MTIER_HAS_CUDA)
  target_sources(client_test PRIVATE allocator_test.cc contract_order_test.cc cuda_test.cc)
  target_compile_definitions(client_test PRIVATE MTIER_TEST_CUDA)
  target_link_libraries(client_test PRIVATE fake_cuda mtier_kernels)
  # An RPATH, unlike a RUNPATH, wins over a real driver in LD_LIBRARY_PATH.
  target_link_options(client_test PRIVATE "LINKER:--disable-new-dtags")
  target_sources(client_inside_test PRIVATE gpu_direct_test.cc)
  target_link_libraries(client_inside_test PRIVATE fake_cuda)
  target_link_options(client_inside_test PRIVATE "LINKER:--disable-new-dtags")
endif()
# In halves, one for each core.
foreach(half 0 1)
  add_test(NAME client_test_${half} COMMAND client_test)
  set_property(TEST client_test_${half} PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=2
               GTEST_SHARD_INDEX=${half} XDG_CACHE_HOME=${CMAKE_BINARY_DIR}/cache)
endforeach()

set_tests_properties(client_inside_test PROPERTIES ENVIRONMENT XDG_CACHE_HOME=${CMAKE_BINARY_DIR}/cache)
