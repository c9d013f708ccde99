add_executable(mtierctl
  admin.cc bench.cc input_file.cc listings.cc main.cc output_file.cc progress.cc pull.cc push.cc
  row_major.cc run.cc safetensors.cc safetensors_header.cc table.cc)
target_link_libraries(mtierctl PRIVATE mtier mtier_common CLI11::CLI11 nlohmann_json::nlohmann_json)
install(TARGETS mtierctl)
