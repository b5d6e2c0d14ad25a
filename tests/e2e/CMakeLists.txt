file(GLOB sources CONFIGURE_DEPENDS *.cpp ../ops/*.cpp)
allot_test(e2e_test LABEL e2e SOURCES ${sources} ../frontend/resp_test.cpp
           LIBRARIES absl::strings allot_agent_frontends allot_checker allot_codec
                     allot_coordinator_api allot_test_support)
target_compile_definitions(e2e_test PRIVATE
  ALLOT_DEPLOY="${PROJECT_SOURCE_DIR}/deploy"
  ALLOT_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures"
  ALLOT_GUIDES="${PROJECT_SOURCE_DIR}/docs/guides")
add_dependencies(e2e_test allot-agent allot-coordinator allotctl)
