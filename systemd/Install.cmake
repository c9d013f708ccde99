# Run by `cmake --install`: writes the units and the configuration for the prefix in force then.
cmake_policy(VERSION 3.22)

# Makes `path` one word of a unit's command line.
function(unit_word result path)
  string(REPLACE "%" "%%" path "${path}")
  if(path MATCHES "[^A-Za-z0-9_./+%-]")
    set(path "\"${path}\"")
  endif()
  set(${result} "${path}" PARENT_SCOPE)
endfunction()

function(install_service source bindir)
  get_filename_component(prefix "${CMAKE_INSTALL_PREFIX}/" ABSOLUTE)
  string(REGEX REPLACE "/$" "" prefix "${prefix}")
  set(etc "${prefix}/etc/mtier")
  if(prefix MATCHES "^/usr(/local)?$")
    set(etc /etc/mtier)
  endif()
  if(NOT IS_ABSOLUTE "${bindir}")
    set(bindir "${prefix}/${bindir}")
  endif()

  unit_word(daemon "${bindir}/mtierd")
  # Variables are expanded in arguments, but not in the program's path.
  string(REPLACE "$" "$$" escaped "${etc}")
  unit_word(config "${escaped}/mtierd.toml")
  unit_word(agent_config "${escaped}/agent.toml")
  foreach(part unit service sandbox)
    file(READ "${source}/parts/${part}.conf" ${part})
  endforeach()

  set(templates mtierd.service.in mtier-agent.service.in mtier-gpu-devices.service
                mtierd.user.service.in)
  set(units system/mtierd system/mtier-agent system/mtier-gpu-devices user/mtierd)
  foreach(template name IN ZIP_LISTS templates units)
    set(path "${prefix}/lib/systemd/${name}.service")
    message(STATUS "Installing: $ENV{DESTDIR}${path}")
    configure_file("${source}/${template}" "$ENV{DESTDIR}${path}" @ONLY NO_SOURCE_PERMISSIONS)
    list(APPEND CMAKE_INSTALL_MANIFEST_FILES "${path}")
  endforeach()
  # The configuration stays out of the manifest, so that uninstalling keeps it.
  set(CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_MANIFEST_FILES} PARENT_SCOPE)

  foreach(sample mtierd.toml agent.toml)
    set(kept "$ENV{DESTDIR}${etc}/${sample}")
    if(EXISTS "${kept}" OR IS_SYMLINK "${kept}")
      message(STATUS "Keeping: ${kept}")
    else()
      file(INSTALL "${source}/${sample}" DESTINATION "${etc}")
    endif()
  endforeach()
endfunction()
