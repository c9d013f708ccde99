target_sources(mtier_banks PRIVATE agent_connection.cc agent_peer.cc agent_watch.cc dpu_bank.cc
                                   far_segment.cc release_queue.cc)
target_link_libraries(mtier_banks PRIVATE mtier_wire spdlog::spdlog)
