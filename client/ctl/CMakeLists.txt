# A library of its own, so that its fuzzer can link it.
add_library(mtier_safetensors STATIC input_file.cc safetensors.cc)
target_include_directories(mtier_safetensors PUBLIC ../include)
target_link_libraries(mtier_safetensors PUBLIC mtier_common nlohmann_json::nlohmann_json)

add_executable(mtierctl
  admin.cc bench.cc completion/completion.cc doctor/banks.cc doctor/daemon.cc doctor/doctor.cc
  doctor/machine.cc formatting.cc job_daemon.cc listings.cc main.cc output_file.cc private_daemon.cc
  private_directory.cc process.cc progress.cc pull.cc push.cc row_major.cc run.cc table.cc
  terminal.cc top/meter.cc top/top.cc top/view.cc)
if(MTIER_HAS_CUDA)
  target_sources(mtierctl PRIVATE doctor/gpus.cc)
else()
  target_sources(mtierctl PRIVATE doctor/without_cuda.cc)
endif()
foreach(shell bash zsh fish)
  embed_text(mtierctl ${shell}_completion client/ctl/completion/mtierctl.${shell})
endforeach()
target_link_libraries(mtierctl PRIVATE mtier mtier_safetensors CLI11::CLI11)
install(TARGETS mtierctl)

# What `mtierctl fit` puts on PYTHONPATH.
set(python ${PROJECT_SOURCE_DIR}/python_client)
foreach(file ${CMAKE_CURRENT_SOURCE_DIR}/sitecustomize.py ${python}/mtier_startup.py)
  get_filename_component(name ${file} NAME)
  configure_file(${file} ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/mtier/${name} COPYONLY)
  install(FILES ${file} DESTINATION ${CMAKE_INSTALL_LIBDIR}/mtier)
endforeach()
if(SKBUILD)
  install(FILES ${python}/mtier_startup.py ${python}/mtier_startup.pth
          DESTINATION ${SKBUILD_PLATLIB_DIR})
endif()

# Neither a shell nor man looks inside a wheel.
if(NOT SKBUILD)
  set(data ${CMAKE_INSTALL_DATADIR})
  install(FILES completion/mtierctl.bash DESTINATION ${data}/bash-completion/completions
          RENAME mtierctl)
  install(FILES completion/mtierctl.fish DESTINATION ${data}/fish/vendor_completions.d)
  # Under /usr, Debian's zsh has a place of its own. The prefix is known only when installing.
  install(CODE [[
    set(zsh_functions site-functions)
    if(CMAKE_INSTALL_PREFIX MATCHES "/usr/?$" AND EXISTS /etc/debian_version)
      set(zsh_functions vendor-completions)
    endif()]])
  install(FILES completion/mtierctl.zsh DESTINATION "${data}/zsh/\${zsh_functions}" RENAME _mtierctl)

  set(pages ${PROJECT_SOURCE_DIR}/docs/man)
  install(FILES ${pages}/mtierctl.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
  install(FILES ${pages}/mtierd.toml.5 DESTINATION ${CMAKE_INSTALL_MANDIR}/man5)
  install(FILES ${pages}/mtierd.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8)
endif()
