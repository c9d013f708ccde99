add_library(mtier_common STATIC failure.cc gpu_uuid.cc mapping.cc sizes.cc text.cc threads.cc
                                unix_socket.cc)
target_compile_definitions(mtier_common PUBLIC MTIER_VERSION="${PROJECT_VERSION}")
target_link_libraries(mtier_common PUBLIC fmt::fmt Threads::Threads)

if(MTIER_HAS_CUDA)
  target_sources(mtier_common PRIVATE cuda/driver.cc)
  target_link_libraries(mtier_common PUBLIC mtier_cuda_headers ${CMAKE_DL_LIBS})
endif()
