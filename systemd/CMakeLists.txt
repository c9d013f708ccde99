# A wheel has no fixed prefix for a unit to point at.
if(SKBUILD)
  return()
endif()

# The prefix is known only when installing, since `cmake --install --prefix` may change it.
install(CODE "
  include([[${CMAKE_CURRENT_SOURCE_DIR}/Install.cmake]])
  install_service([[${CMAKE_CURRENT_SOURCE_DIR}]] [[${CMAKE_INSTALL_BINDIR}]])"
  COMPONENT daemon)

# Not the library directory: systemd reads lib/ also where that is lib64/.
install(FILES mtier.sysusers DESTINATION lib/sysusers.d RENAME mtier.conf COMPONENT daemon)
