# All but the C ABI, so that tests can link it.
add_library(mtier_kernels_core STATIC cache.cc classifier.cc kernel.cc l2.cc launch.cc nvrtc.cc
                                        operands.cc program.cc)
target_link_libraries(mtier_kernels_core PUBLIC mtier_client_common)
set_target_properties(mtier_kernels_core PROPERTIES CXX_VISIBILITY_PRESET hidden)
embed_text(mtier_kernels_core dtype client/include/mtier/dtype.h)
foreach(name arguments elementwise hardware hooks numbers probe scaled scaling stripes)
  embed_text(mtier_kernels_core ${name} client/kernels/device/${name}.cuh)
endforeach()

add_library(mtier_kernels SHARED abi.cc)
add_library(mtier::kernels ALIAS mtier_kernels)
set_target_properties(mtier_kernels PROPERTIES EXPORT_NAME kernels)
target_link_libraries(mtier_kernels PRIVATE mtier_kernels_core)
publish_library(mtier_kernels ${CMAKE_CURRENT_SOURCE_DIR}/libmtier_kernels.map)
