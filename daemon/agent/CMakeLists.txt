# Apart, for its fuzzer.
add_library(mtier_runs STATIC runs.cc)
target_link_libraries(mtier_runs PUBLIC mtier_common mtier_proto)

target_sources(mtierd PRIVATE client_session.cc control_connection.cc daemon_connection.cc
                              data_connection.cc handshake_queue.cc port.cc rate_limited_log.cc
                              region.cc remote_clients.cc server.cc settings.cc staging.cc)
target_link_libraries(mtierd PRIVATE mtier_runs mtier_wire)
