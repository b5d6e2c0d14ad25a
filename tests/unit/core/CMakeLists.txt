find_package(rapidcheck REQUIRED)

allot_test(
  core_test LABEL unit
  SOURCES accounting_test.cpp
          limit_spec_test.cpp check_test.cpp cluster_test.cpp concurrency_test.cpp lease_test.cpp
          meter_test.cpp outage_test.cpp simulator_fixture.cpp simulator_test.cpp ticket_test.cpp wait_test.cpp
  LIBRARIES allot_simulator allot_budget_text rapidcheck)
target_compile_definitions(
  core_test PRIVATE ALLOT_SCENARIOS="${PROJECT_SOURCE_DIR}/tests/sim/scenarios.json")
