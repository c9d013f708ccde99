# Each is a libFuzzer program in scripts/fuzz's build. In others it is a test that runs the inputs
# that are kept: examples, and whatever a fuzzer has found.
add_library(fuzz_entry OBJECT entry.cc)
target_link_libraries(fuzz_entry PUBLIC mtier_common)
if(MTIER_SANITIZE MATCHES fuzzer)
  target_compile_definitions(fuzz_entry PRIVATE MTIER_LIBFUZZER)
  target_link_options(fuzz_entry PUBLIC -fsanitize=fuzzer)
endif()

add_custom_target(fuzzers)

function(add_fuzzer name)
  add_executable(fuzz_${name} ${name}.cc)
  target_link_libraries(fuzz_${name} PRIVATE fuzz_entry ${ARGN})
  add_dependencies(fuzzers fuzz_${name})
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${CMAKE_CURRENT_SOURCE_DIR}/inputs/${name})
endfunction()

add_fuzzer(specs mtier_config mtier_wire)
add_fuzzer(side_packets mtier_service)
add_fuzzer(grpc_framing mtier_client)
add_fuzzer(data_frames mtier_runs mtier_wire)
add_fuzzer(manifests mtier_client)
add_fuzzer(safetensors mtier_safetensors)
