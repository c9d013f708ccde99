add_library(mtier_wire STATIC frames.cc proof.cc tcp.cc ucx.cc ucx_loader.cc)
target_link_libraries(mtier_wire PUBLIC mtier_common PRIVATE PkgConfig::sodium ${CMAKE_DL_LIBS})
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
target_compile_definitions(mtier_wire PRIVATE MTIER_BIN_TO_LIB="${bin_to_lib}")

if(MTIER_HAS_UCX)
  add_subdirectory(ucx_plugin)
  add_dependencies(mtier_wire mtier_ucx)
endif()
