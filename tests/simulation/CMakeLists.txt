add_executable(simulation main.cc node.cc process.cc world.cc)
target_link_libraries(simulation PRIVATE mtier_client mtier_ledger)
# The arena's steady_clock::now becomes the simulated time.
target_link_options(simulation PRIVATE "LINKER:--wrap=_ZNSt6chrono3_V212steady_clock3nowEv")
add_test(NAME simulation COMMAND simulation)
