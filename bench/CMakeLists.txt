find_package(benchmark REQUIRED)

add_executable(bench_arena arena.cc)
target_link_libraries(bench_arena PRIVATE mtier benchmark::benchmark)
