add_executable(common_test text_test.cc unix_socket_test.cc)
target_link_libraries(common_test PRIVATE mtier_common GTest::gtest_main)
add_test(NAME common_test COMMAND common_test)
