add_executable(simulation bank.cc main.cc node.cc process.cc world.cc)
target_link_libraries(simulation PRIVATE mtier_arena mtier_service)
# steady_clock::now becomes the simulated time, and a timed wait lets the rest of the world run.
target_link_options(simulation PRIVATE "LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv"
                                       "LINKER:--wrap=pthread_cond_clockwait")
add_test(NAME simulation COMMAND simulation)
