# Apart from libmtier, so that tests can reach inside.
add_library(mtier_client STATIC
  arena/arena.cc arena/arena_cache.cc arena/arena_use.cc arena/blocks.cc arena/file_store.cc
  arena/heap.cc arena/host_segment.cc arena/staged_segment.cc arena/tidier.cc arena/wiring.cc
  connection/agent_anchor.cc connection/agent_link.cc connection/agent_socket.cc
  connection/agents.cc connection/channel.cc connection/connection.cc
  connection/daemon_supplier.cc connection/link.cc connection/settings.cc
  engines/chunks.cc engines/copy_pool.cc engines/cpu_engine.cc engines/crew.cc engines/stage.cc
  engines/staged_engine.cc engines/usher.cc fork.cc session.cc shares/manifest.cc variables.cc)
if(MTIER_HAS_CUDA)
  target_sources(mtier_client PRIVATE arena/gpu_segment.cc arena/pinning.cc engines/cuda_engine.cc)
else()
  target_sources(mtier_client PRIVATE without_cuda.cc)
endif()
target_include_directories(mtier_client PUBLIC include)
target_link_libraries(mtier_client PUBLIC mtier_wire mtier_proto_lite PRIVATE PkgConfig::nghttp2)
set_target_properties(mtier_client PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_library(mtier SHARED abi/admin.cc abi/blocks.cc abi/edge.cc abi/figures.cc abi/memory.cc
                         abi/shares.cc abi/transfers.cc)
add_library(mtier::mtier ALIAS mtier)
target_include_directories(mtier PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
                                        $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(mtier PRIVATE mtier_client)
# Never unloaded, since its threads and its fork handler may outlive a dlclose.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/abi/libmtier.map)
target_link_options(mtier PRIVATE "LINKER:--version-script=${exports}" "LINKER:-z,nodelete"
                                  "LINKER:--no-undefined")
set_target_properties(mtier PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                       LINK_DEPENDS ${exports})

add_subdirectory(ctl)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(mtierConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
file(RELATIVE_PATH pc_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(mtier.pc.in mtier.pc @ONLY)

install(TARGETS mtier EXPORT mtier)
install(DIRECTORY include/mtier TYPE INCLUDE)
install(EXPORT mtier NAMESPACE mtier:: FILE mtierConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/mtier)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mtierConfigVersion.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/mtier)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/mtier.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
