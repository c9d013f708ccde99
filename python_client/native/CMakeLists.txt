# It lies beside libmtier, where mtier/_library.py finds it.
add_library(mtier_python MODULE
  banks.cc
  binding.cc
  block.cc
  callbacks.cc
  client.cc
  copy.cc
  kernels.cc
  module.cc
  releaser.cc
  shares.cc
  streams.cc
  transfer.cc)
target_include_directories(mtier_python SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_definitions(mtier_python PRIVATE Py_LIMITED_API=0x030A0000)
# Python reads fields by their offsets, in structs that derive from PyObject.
target_compile_options(mtier_python PRIVATE -Wno-invalid-offsetof)
# A small transfer makes a hundred calls into Python.
target_compile_options(mtier_python PRIVATE -fno-plt)
target_link_libraries(mtier_python PRIVATE mtier Threads::Threads)
set_target_properties(mtier_python PROPERTIES PREFIX "" SUFFIX .abi3.so CXX_VISIBILITY_PRESET hidden)
install(TARGETS mtier_python LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
