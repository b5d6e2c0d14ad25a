add_subdirectory(core)
add_subdirectory(store)

file(GLOB sources CONFIGURE_DEPENDS agent/*.cpp io/*.cpp text/*.cpp)
allot_test(unit_test LABEL unit SOURCES ${sources} ../fuzz/replay_test.cpp
           LIBRARIES allot_agent_frontends allot_budget_text allot_codec allot_fuzz_targets
                     allot_http allot_test_support)
