# Adds the .cpp files that match the patterns to `target`, relative to the current directory.
function(allot_sources target)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  target_sources(${target} PRIVATE ${sources})
endfunction()

# allot_library(NAME SOURCES pattern... [PUBLIC target...] [PRIVATE target...])
function(allot_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(${name} STATIC)
  allot_sources(${name} ${ARG_SOURCES})
  target_link_libraries(${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
endfunction()

# A library of the code generated from each PATH.proto, relative to the current directory.
function(allot_proto target)
  add_library(${target} STATIC)
  foreach(path IN LISTS ARGN)
    add_custom_command(
      OUTPUT ${path}.pb.cc ${path}.pb.h
      COMMAND protobuf::protoc --cpp_out=${PROJECT_BINARY_DIR} -I${PROJECT_SOURCE_DIR}
              ${CMAKE_CURRENT_SOURCE_DIR}/${path}.proto
      DEPENDS ${path}.proto)
    target_sources(${target} PRIVATE ${path}.pb.cc)
  endforeach()
  target_include_directories(${target} SYSTEM PUBLIC ${PROJECT_BINARY_DIR})
  target_link_libraries(${target} PUBLIC protobuf::libprotobuf-lite)
  target_compile_options(${target} PRIVATE -Wno-conversion)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# Gives `target` the file DIRECTORY/openapi.json as a string literal, in "openapi.inc".
function(allot_embed_openapi target directory)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${directory}/openapi.json)
  file(READ ${directory}/openapi.json document)
  file(CONFIGURE OUTPUT openapi.inc CONTENT [[R"json(@document@)json"]] @ONLY)
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
