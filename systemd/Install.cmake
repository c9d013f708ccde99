# Run by `cmake --install`: writes the unit and the configuration for the prefix in force then.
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
  string(REPLACE "$" "$$" config "${etc}/mtierd.toml")
  unit_word(config "${config}")
  set(unit "${prefix}/lib/systemd/system/mtierd.service")
  message(STATUS "Installing: $ENV{DESTDIR}${unit}")
  configure_file("${source}/mtierd.service.in" "$ENV{DESTDIR}${unit}" @ONLY NO_SOURCE_PERMISSIONS)
  # The configuration stays out of the manifest, so that uninstalling keeps it.
  set(CMAKE_INSTALL_MANIFEST_FILES ${CMAKE_INSTALL_MANIFEST_FILES} "${unit}" PARENT_SCOPE)

  set(kept "$ENV{DESTDIR}${etc}/mtierd.toml")
  if(EXISTS "${kept}" OR IS_SYMLINK "${kept}")
    message(STATUS "Keeping: ${kept}")
  else()
    file(INSTALL "${source}/mtierd.toml" DESTINATION "${etc}")
  endif()
endfunction()
