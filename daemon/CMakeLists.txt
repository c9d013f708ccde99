add_library(mtier_config STATIC config/config.cc config/settings.cc config/toml_file.cc)
target_link_libraries(mtier_config PUBLIC mtier_common PRIVATE tomlplusplus::tomlplusplus)

add_library(mtier_ledger STATIC ledger/ledger.cc)

add_library(mtier_banks STATIC banks/bank.cc banks/host/host_bank.cc banks/host/memory_budget.cc
                               banks/host/pager.cc banks/host/reserve.cc)
target_link_libraries(mtier_banks PUBLIC mtier_config mtier_proto PRIVATE PkgConfig::numa)
if(MTIER_HAS_CUDA)
  target_sources(mtier_banks PRIVATE banks/gpu/gpu_bank.cc banks/gpu/segments.cc)
else()
  target_sources(mtier_banks PRIVATE banks/gpu/absent.cc)
endif()

add_executable(mtierd main.cc service/broker.cc service/catalog.cc service/event_loop.cc
                      service/grpc_server.cc service/listeners.cc service/reaper.cc
                      service/roster.cc service/side_server.cc)
target_link_libraries(mtierd PRIVATE mtier_banks PkgConfig::numa mtier_ledger mtier_grpc spdlog::spdlog CLI11::CLI11
                                     PkgConfig::systemd ${GRPC_REFLECTION})
install(TARGETS mtierd)
