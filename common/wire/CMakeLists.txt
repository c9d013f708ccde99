add_library(mtier_wire STATIC frames.cc long_lived_memory.cc rdma.cc tcp.cc tls.cc ucx.cc)
target_link_libraries(mtier_wire PUBLIC mtier_common PRIVATE PkgConfig::gnutls)

if(MTIER_HAS_UCX)
  add_subdirectory(ucx_plugin)
  add_dependencies(mtier_wire mtier_ucx)
endif()
