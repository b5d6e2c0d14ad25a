include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Shared, and showing only allot::Limiter, so that its users need none of our dependencies' headers.
add_library(allot_agent SHARED)
allot_sources(allot_agent *.cpp)
add_library(Allot::agent ALIAS allot_agent)
target_link_libraries(allot_agent PRIVATE allot_agent_runtime)
target_compile_features(allot_agent PUBLIC cxx_std_20)
target_include_directories(allot_agent INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/agent/include>)
target_link_options(allot_agent PRIVATE
  LINKER:--as-needed,-Bsymbolic-functions,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(allot_agent PROPERTIES
  EXPORT_NAME agent
  OUTPUT_NAME allot-agent
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  VERSION ${PROJECT_VERSION}
  SOVERSION 0.1) # Changes only when programs must be rebuilt.

set(package_directory ${CMAKE_INSTALL_LIBDIR}/cmake/Allot)
write_basic_package_version_file(AllotConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(TARGETS allot_agent EXPORT Allot COMPONENT library
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/agent/include/ TYPE INCLUDE COMPONENT library)
install(EXPORT Allot NAMESPACE Allot:: FILE AllotConfig.cmake DESTINATION ${package_directory}
        COMPONENT library)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/AllotConfigVersion.cmake DESTINATION ${package_directory}
        COMPONENT library)
