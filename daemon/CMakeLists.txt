add_library(mtier_config STATIC config/accounts.cc config/config.cc config/settings.cc
                                config/token.cc config/toml_file.cc)
target_link_libraries(mtier_config PUBLIC mtier_common PRIVATE tomlplusplus::tomlplusplus)

add_library(mtier_ledger STATIC ledger/ledger.cc ledger/shares.cc)
target_link_libraries(mtier_ledger PUBLIC mtier_common)

add_library(mtier_policy STATIC policy/access.cc policy/refusal.cc policy/share_name.cc)
target_link_libraries(mtier_policy PUBLIC mtier_config mtier_ledger mtier_proto)

add_library(mtier_banks STATIC banks/bank.cc banks/gpu/probe.cc banks/host/host_bank.cc
                               banks/host/page_allocator.cc banks/host/reserve.cc banks/inherited.cc
                               banks/memory_budget.cc banks/open.cc banks/record.cc)
target_link_libraries(mtier_banks PUBLIC mtier_config mtier_proto PRIVATE PkgConfig::numa
                                                                PkgConfig::gnutls)
if(MTIER_HAS_CUDA)
  target_sources(mtier_banks PRIVATE banks/gpu/gpu_bank.cc banks/gpu/segments.cc)
else()
  target_sources(mtier_banks PRIVATE banks/gpu/absent.cc)
endif()

set(out ${CMAKE_CURRENT_BINARY_DIR}/health)
file(MAKE_DIRECTORY ${out})
add_custom_command(
  OUTPUT ${out}/health.pb.cc ${out}/health.pb.h ${out}/health.grpc.pb.cc ${out}/health.grpc.pb.h
  COMMAND protobuf::protoc -I${CMAKE_CURRENT_SOURCE_DIR}/service --cpp_out=${out} --grpc_out=${out}
          --plugin=protoc-gen-grpc=${GRPC_CPP_PLUGIN} health.proto
  DEPENDS service/health.proto)
add_library(mtier_health STATIC ${out}/health.pb.cc ${out}/health.grpc.pb.cc)
target_include_directories(mtier_health SYSTEM PUBLIC ${out})
target_compile_options(mtier_health PRIVATE -w)
target_link_libraries(mtier_health PUBLIC protobuf::libprotobuf PkgConfig::grpcpp)

# All that is served, but for gRPC itself.
add_library(mtier_service STATIC
  loop/event_loop.cc loop/listeners.cc service/administration.cc service/catalog.cc
  service/client_table.cc service/gpu_opener.cc service/handle_exporter.cc service/leases.cc
  service/reaper.cc service/recovery.cc service/remote_share_finder.cc service/revise.cc
  service/service.cc service/share_directory.cc service/side_server.cc service/state.cc
  systemd/descriptor_store.cc systemd/manager.cc)
target_link_libraries(mtier_service PUBLIC mtier_banks mtier_policy spdlog::spdlog PkgConfig::systemd
                                    PRIVATE PkgConfig::numa)

add_executable(mtierd main.cc metrics/metrics.cc serve.cc service/grpc_server.cc setup.cc)
target_link_libraries(mtierd PRIVATE mtier_service mtier_grpc mtier_health CLI11::CLI11
                                     PkgConfig::prometheus ${GRPC_REFLECTION})
add_subdirectory(agent)
add_subdirectory(banks/disk)
add_subdirectory(banks/dpu)
install(TARGETS mtierd COMPONENT daemon)
