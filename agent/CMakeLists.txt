# In C++26, GCC zeroes uninitialized storage, which includes the inline buffers of every check.
if(NOT ALLOT_SANITIZE)
  add_compile_options(-ftrivial-auto-var-init=uninitialized)
endif()

# Much of this goes into the shared library.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

allot_library(allot_agent_core SOURCES core/*.cpp core/*/*.cpp PUBLIC allot_model)

allot_proto(allot_agent_proto runtime/ledger frontend/envoy/messages)
target_link_libraries(allot_agent_proto PUBLIC allot_link_proto)

# Does not link allot_net, so that the simulator can link its own implementation.
add_library(allot_agent_driver OBJECT)
allot_sources(allot_agent_driver runtime/*.cpp)
target_link_libraries(allot_agent_driver
  PUBLIC allot_agent_core allot_codec allot_process
  PRIVATE allot_agent_proto allot_budget_text PkgConfig::sodium)

allot_library(allot_agent_runtime SOURCES frontend/shared/*.cpp
  PUBLIC allot_agent_driver allot_http PRIVATE allot_budget_text)

allot_library(allot_agent_frontends
  SOURCES frontend/envoy/*.cpp frontend/http/*.cpp frontend/resp/*.cpp
  PUBLIC absl::flat_hash_map allot_agent_proto allot_agent_runtime PkgConfig::nghttp2
  PRIVATE allot_budget_text Boost::json)
allot_embed_openapi(allot_agent_frontends frontend/http)

add_subdirectory(frontend/library)

add_executable(allot-agent main.cpp)
target_link_libraries(allot-agent PRIVATE allot_agent_frontends)
