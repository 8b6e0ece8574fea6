# Unity builds, for the configurations that are mostly built once, from nothing. Compiling several
# files as one parses their headers, and instantiates their templates, only once.

find_package(Python3 REQUIRED COMPONENTS Interpreter)
cmake_path(SET grouping_script NORMALIZE ${CMAKE_CURRENT_LIST_DIR}/../scripts/group_sources.py)

function(group_sources_of_target target)
  get_target_property(folder ${target} SOURCE_DIR)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cc$")
  list(FILTER sources EXCLUDE REGEX "\\.pb\\.cc$")
  list(TRANSFORM sources PREPEND ${folder}/ REGEX "^[^/]")
  list(LENGTH sources count)
  if(count LESS 2)
    return()
  endif()

  # An edit can change which files may share a group.
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${grouping_script} ${sources})
  execute_process(COMMAND ${Python3_EXECUTABLE} ${grouping_script} ${sources}
                  OUTPUT_VARIABLE output COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[^\n]+" lines "${output}")
  set(number 0)
  foreach(line IN LISTS lines)
    math(EXPR number "${number} + 1")
    string(REPLACE "\t" ";" group "${line}")
    set_source_files_properties(${group} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${number})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# Makes a unity build of every target in the folder and below it.
function(cistern_group_sources folder)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    group_sources_of_target(${target})
  endforeach()
  get_directory_property(subfolders DIRECTORY ${folder} SUBDIRECTORIES)
  foreach(subfolder IN LISTS subfolders)
    cistern_group_sources(${subfolder})
  endforeach()
endfunction()
