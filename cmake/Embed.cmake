# embed_text(TARGET NAME FILE): <NAME>.inc, on the target's include path, is FILE as a string
# literal. It is for source that is compiled at run time as one text, so the project's own includes
# are left out, and line numbers are kept.
function(embed_text target name file)
  file(READ ${PROJECT_SOURCE_DIR}/${file} text)
  string(REGEX REPLACE "#pragma once|#include \"[^\"]*\"" "" text "${text}")
  set(directory ${CMAKE_CURRENT_BINARY_DIR}/embedded)
  file(CONFIGURE OUTPUT ${directory}/${name}.inc @ONLY
       CONTENT "R\"embedded(#line 1 \"@file@\"\n@text@)embedded\"\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  target_include_directories(${target} PRIVATE ${directory})
endfunction()
