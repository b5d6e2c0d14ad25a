allot_test(store_test LABEL unit
           SOURCES backup_test.cpp etcd_fault_test.cpp etcd_test.cpp fixtures.cpp
                   identity_test.cpp sqlite_test.cpp store_test.cpp
           LIBRARIES allot_agent_core allot_budget_text allot_coordinator_runtime allot_etcd_store
                     allot_test_etcd SQLiteCpp)
