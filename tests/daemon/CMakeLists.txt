add_executable(daemon_test bank_contract_test.cc config_test.cc disk_bank_test.cc ledger_test.cc
                           host_bank_test.cc memory_budget_test.cc policy_test.cc)
target_link_libraries(daemon_test PRIVATE mtier_banks mtier_policy mtier_wire GTest::gtest_main)
# A dpu bank is tried against a real agent.
target_sources(daemon_test PRIVATE dpu_bank_test.cc)
set_property(SOURCE dpu_bank_test.cc PROPERTY COMPILE_DEFINITIONS
                                              MTIER_BUILD_DIR="${CMAKE_BINARY_DIR}")
add_dependencies(daemon_test mtierd)
if(MTIER_HAS_CUDA)
  target_sources(daemon_test PRIVATE gpu_bank_test.cc)
  target_link_libraries(daemon_test PRIVATE fake_cuda)
  # An RPATH, unlike a RUNPATH, wins over a real driver in LD_LIBRARY_PATH.
  target_link_options(daemon_test PRIVATE "LINKER:--disable-new-dtags")
endif()
add_test(NAME daemon_test COMMAND daemon_test)
