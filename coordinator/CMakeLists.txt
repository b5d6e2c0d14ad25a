allot_library(allot_coordinator_core SOURCES cluster/*.cpp core/*.cpp core/*/*.cpp
  PUBLIC allot_model)

allot_proto(allot_store_proto store/backup/backup store/etcd/values)

# Apart from the store, so that allotctl can check a backup without linking SQLite.
allot_library(allot_backup_file SOURCES store/backup/backup_file.cpp PRIVATE allot_model)

file(GLOB store_sources CONFIGURE_DEPENDS store/*.cpp store/backup/*.cpp store/sqlite/*.cpp)
list(FILTER store_sources EXCLUDE REGEX "/backup_file\\.cpp$")
allot_library(allot_store SOURCES ${store_sources}
  PUBLIC allot_backup_file allot_model
  PRIVATE allot_budget_text allot_coordinator_core allot_process allot_store_proto SQLiteCpp)

allot_library(allot_etcd_store SOURCES store/etcd/*.cpp
  PUBLIC allot_http allot_store
  PRIVATE allot_coordinator_core allot_store_proto Boost::json PkgConfig::zstd)

# Does not link allot_net, so that the simulator can link its own implementation.
add_library(allot_coordinator_driver OBJECT)
allot_sources(allot_coordinator_driver runtime/*.cpp)
target_link_libraries(allot_coordinator_driver
  PUBLIC allot_budget_text allot_codec allot_coordinator_core allot_process allot_store)

add_library(allot_coordinator_runtime STATIC)
target_link_libraries(allot_coordinator_runtime PUBLIC allot_coordinator_driver allot_net)

add_subdirectory(dashboard)
allot_library(allot_coordinator_api SOURCES api/*.cpp
  PUBLIC allot_coordinator_runtime allot_http
  PRIVATE allot_coordinator_dashboard nlohmann_json::nlohmann_json)
allot_embed_openapi(allot_coordinator_api api)

add_executable(allot-coordinator)
allot_sources(allot-coordinator *.cpp)
target_link_libraries(allot-coordinator PRIVATE allot_coordinator_api allot_etcd_store OpenSSL::SSL)

file(GLOB ctl_sources CONFIGURE_DEPENDS ctl/*.cpp)
list(FILTER ctl_sources EXCLUDE REGEX "/main\\.cpp$")
allot_library(allot_ctl SOURCES ${ctl_sources}
  PRIVATE allot_backup_file allot_budget_text allot_http CLI11::CLI11 nlohmann_json::nlohmann_json)
# GCC wrongly reports the allocation of an inlined std::generator frame as mismatched.
target_compile_options(allot_ctl PRIVATE -Wno-mismatched-new-delete)
add_executable(allotctl ctl/main.cpp)
target_link_libraries(allotctl PRIVATE allot_ctl)
