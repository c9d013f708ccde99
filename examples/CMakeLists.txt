add_executable(example_offload offload.cc)
target_link_libraries(example_offload PRIVATE mtier::mtier)
