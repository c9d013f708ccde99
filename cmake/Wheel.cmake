# What differs when scikit-build-core drives the build, for `pip install` and `pip wheel`.
if(SKBUILD_STATE STREQUAL editable)
  message(FATAL_ERROR "mtier has no editable install. Run scripts/setup, whose .venv imports mtier "
                      "from this checkout.")
endif()

# From the build's requirements, so that every wheel has GPU support, wherever it was built.
if(MTIER_CUDA)
  find_path(MTIER_CUDA_INCLUDE_DIR cudaTypedefs.h PATH_SUFFIXES nvidia/cu13/include
            PATHS ${CMAKE_PREFIX_PATH} NO_DEFAULT_PATH)
endif()

function(finish_wheel)
  if(NOT Python_FOUND)
    message(FATAL_ERROR "The wheel needs the headers of Python 3.10 or later (python3-dev).")
  endif()
  if(MTIER_CUDA AND NOT MTIER_HAS_CUDA)
    message(FATAL_ERROR "This wheel would lack GPU support. Install the requirements under "
                        "[build-system] in pyproject.toml, or set CMAKE_ARGS=-DMTIER_CUDA=OFF.")
  endif()
  # These are compiled in, so no shared library may stand for them in the licence notices.
  find_file(CLI11_HEADER CLI/CLI.hpp REQUIRED)
  find_file(JSON_HEADER nlohmann/json.hpp REQUIRED)
  find_file(TOML_HEADER toml++/toml.h REQUIRED)
  install(CODE "
    execute_process(COMMAND [[${Python_EXECUTABLE}]] -B
                            [[${PROJECT_SOURCE_DIR}/scripts/bundle/for_wheel.py]]
                            \"\${CMAKE_INSTALL_PREFIX}\"
                            [[${CLI11_HEADER}]] [[${JSON_HEADER}]] [[${TOML_HEADER}]]
                    COMMAND_ERROR_IS_FATAL ANY)")
endfunction()
# After every other install rule.
cmake_language(DEFER CALL finish_wheel)
