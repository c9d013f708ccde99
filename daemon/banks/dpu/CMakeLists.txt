target_sources(mtier_banks PRIVATE agent_client.cc agent_connection.cc agent_watch.cc client_paths.cc dpu_bank.cc
                                   release_queue.cc)
target_link_libraries(mtier_banks PRIVATE mtier_wire spdlog::spdlog)
