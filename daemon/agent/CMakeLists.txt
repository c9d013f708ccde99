# Apart from the agent, since a dpu bank reads the same file.
add_library(mtier_token STATIC token.cc)
target_link_libraries(mtier_token PUBLIC mtier_config)
