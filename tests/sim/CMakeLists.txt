# It links nothing, so that it cannot share a bug with the product.
allot_library(allot_checker SOURCES check/*.cpp)

# Runs the product's drivers. simulation/platform.cpp replaces allot_net and the wrapped functions:
# allot::now(), allot::get_secure_random() and std::chrono::system_clock::now().
allot_library(allot_simulation SOURCES simulation/*.cpp
  PUBLIC allot_agent_driver allot_coordinator_driver)
target_link_options(allot_simulation INTERFACE
  LINKER:--wrap=_ZN5allot3nowEv
  LINKER:--wrap=_ZN5allot17get_secure_randomEv
  LINKER:--wrap=_ZNSt6chrono3_V212system_clock3nowEv)

allot_library(allot_simulator
  SOURCES chaos/*.cpp plot.cpp report.cpp scenario*.cpp traffic.cpp
  PUBLIC allot_checker allot_simulation PRIVATE nlohmann_json::nlohmann_json)

add_executable(allot-sim main.cpp)
target_link_libraries(allot-sim PRIVATE allot_simulator CLI11::CLI11)
