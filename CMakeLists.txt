cmake_minimum_required(VERSION 3.20)
project(martlet CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -fopenmp-simd -fno-math-errno -fno-trapping-math -Wno-psabi)
include_directories(native)
find_package(Threads REQUIRED)

# The table knows nothing of TensorFlow, so its tests run under sanitizers on their own.
file(GLOB TABLE_SOURCES CONFIGURE_DEPENDS native/runtime/*.cc native/table/*.cc)
add_library(table OBJECT ${TABLE_SOURCES})

file(GLOB OP_SOURCES CONFIGURE_DEPENDS native/ops/*.cc)
add_library(martlet MODULE native/c_api.cc ${OP_SOURCES})
target_link_libraries(martlet PRIVATE table Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS martlet LIBRARY DESTINATION martlet/embeddings)

add_executable(table_test EXCLUDE_FROM_ALL tests/native/table_test.cc)
target_link_libraries(table_test PRIVATE table Threads::Threads)
