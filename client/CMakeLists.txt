# A library that programs link, which exports only what its map names. It is never unloaded, since
# its threads and fork handlers may outlive a dlclose.
function(publish_library target exports)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/client/include>
                                              $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_options(${target} PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete"
                                        "LINKER:--no-undefined")
  set_target_properties(${target} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                             LINK_DEPENDS ${exports})
  install(TARGETS ${target} EXPORT mtier LIBRARY NAMELINK_COMPONENT dev)
endfunction()

# What libmtier and libmtier_kernels both have.
add_library(mtier_client_common STATIC base/dtypes.cc base/guard.cc base/variables.cc)
target_include_directories(mtier_client_common PUBLIC include)
target_link_libraries(mtier_client_common PUBLIC mtier_common)

# With no protocol in it, so that the simulation can link it beside the daemon's service.
add_library(mtier_arena STATIC
  arena/arena.cc arena/bank_chooser.cc arena/bank_table.cc arena/block_table.cc arena/heap.cc
  arena/pool.cc arena/segment_cache.cc arena/transfer_order.cc base/fork.cc
  segments/pinned_budget.cc segments/transfer.cc)
target_link_libraries(mtier_arena PUBLIC mtier_client_common)

# Apart from libmtier, so that tests can reach inside.
add_library(mtier_client STATIC
  allocator.cc base/background.cc base/kernel_library.cc base/nvtx.cc base/worker_pool.cc
  connection/agent_link.cc connection/agent_socket.cc connection/agents.cc connection/channel.cc
  connection/connection.cc connection/daemon_link.cc connection/daemon_supplier.cc
  connection/holdings.cc connection/path_chooser.cc connection/settings.cc engines/cast.cc
  engines/cast_loops.cc engines/chunks.cc engines/copy_pool.cc engines/cpu_engine.cc engines/host_job.cc
  engines/staged_engine.cc engines/staging_buffer.cc segments/file_store.cc
  segments/host_segment.cc segments/staged_segment.cc session.cc shares/manifest.cc)
if(MTIER_HAS_CUDA)
  set_source_files_properties(base/nvtx.cc PROPERTIES COMPILE_DEFINITIONS MTIER_HAS_NVTX)
  target_sources(mtier_client PRIVATE engines/cuda_engine.cc engines/fences.cc engines/gpu_copies.cc
                                      engines/gpu_transfer.cc segments/gpu_segment.cc segments/pinning.cc)
else()
  target_sources(mtier_client PRIVATE without_cuda.cc)
endif()
target_link_libraries(mtier_client PUBLIC mtier_arena mtier_wire mtier_proto_lite
                                   PRIVATE PkgConfig::nghttp2)
set_target_properties(mtier_arena mtier_client mtier_client_common PROPERTIES
                      CXX_VISIBILITY_PRESET hidden)
# Vectorised in every kind of build. Nothing looks at floating-point exceptions.
set_source_files_properties(engines/cast_loops.cc PROPERTIES COMPILE_OPTIONS
                            "-O3;-fno-trapping-math;-fno-strict-aliasing")

add_library(mtier SHARED abi/allocator.cc abi/blocks.cc abi/client.cc abi/daemon.cc abi/memory.cc
                         abi/shares.cc abi/transfers.cc)
add_library(mtier::mtier ALIAS mtier)
target_link_libraries(mtier PRIVATE mtier_client)
publish_library(mtier ${CMAKE_CURRENT_SOURCE_DIR}/abi/libmtier.map)

if(MTIER_HAS_CUDA)
  add_subdirectory(kernels)
  add_dependencies(mtier mtier_kernels)
endif()
add_subdirectory(ctl)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(mtierConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH pc_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(mtier.pc.in mtier.pc @ONLY)

install(DIRECTORY include/mtier TYPE INCLUDE COMPONENT dev)
install(EXPORT mtier NAMESPACE mtier:: FILE mtierConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/mtier COMPONENT dev)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mtierConfigVersion.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/mtier COMPONENT dev)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mtier.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
        COMPONENT dev)
