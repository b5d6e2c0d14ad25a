# Much of this goes into the shared library.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

# What the pure cores need.
allot_library(allot_model
  SOURCES base/*.cpp meter/*.cpp budget/budget.cpp wire/messages.cpp wire/shard.cpp
  PUBLIC absl::btree absl::inlined_vector absl::strings absl::time Boost::headers
  PRIVATE PkgConfig::xxhash)

allot_library(allot_process SOURCES process/*.cpp
  PUBLIC absl::strings spdlog::spdlog Threads::Threads
  PRIVATE CLI11::CLI11 OpenSSL::Crypto prometheus-cpp::core)
target_compile_definitions(allot_process PRIVATE ALLOT_VERSION="${PROJECT_VERSION}")

file(GLOB text_sources CONFIGURE_DEPENDS budget/*.cpp)
list(FILTER text_sources EXCLUDE REGEX "/budget\\.cpp$")
allot_library(allot_budget_text SOURCES ${text_sources}
  PUBLIC allot_model PRIVATE allot_process nlohmann_json::nlohmann_json yaml-cpp)

allot_proto(allot_link_proto wire/link)
allot_library(allot_codec SOURCES wire/codec.cpp wire/read.cpp wire/write.cpp
  PUBLIC allot_model PRIVATE allot_budget_text allot_link_proto)

allot_library(allot_net SOURCES net/*.cpp
  PUBLIC allot_process PRIVATE Boost::headers Boost::url OpenSSL::SSL)
# Beast's parser asserts, wrongly, that an empty chunked body never arrives in pieces.
target_compile_definitions(allot_net PUBLIC BOOST_DISABLE_ASSERTS)
# Asio keeps two finished operations for reuse: too few once replies are deferred.
target_compile_definitions(allot_net PRIVATE BOOST_ASIO_RECYCLING_ALLOCATOR_CACHE_SIZE=8)

allot_library(allot_http SOURCES http/*.cpp
  PUBLIC allot_net PRIVATE Boost::headers nlohmann_json::nlohmann_json)
