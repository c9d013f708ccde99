# Apart from the agent, since a dpu bank reads the same file.
add_library(mtier_token STATIC token.cc)
target_link_libraries(mtier_token PUBLIC mtier_config)

target_sources(mtierd PRIVATE anchor.cc holders.cc lane.cc lobby.cc mailbox.cc node.cc port.cc
                              quiet_log.cc region.cc server.cc settings.cc staging.cc tenancy.cc)
target_link_libraries(mtierd PRIVATE mtier_token mtier_wire)
