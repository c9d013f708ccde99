add_library(mtier_wire STATIC frames.cc proof.cc tcp.cc ucx.cc)
target_link_libraries(mtier_wire PUBLIC mtier_common PRIVATE PkgConfig::sodium ${CMAKE_DL_LIBS})
