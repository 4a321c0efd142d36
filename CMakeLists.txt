cmake_minimum_required(VERSION 3.20)
project(martlet CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options(-Wall -Wextra -fopenmp-simd -fno-math-errno -fno-trapping-math -Wno-psabi)
include_directories(native)
find_package(Threads REQUIRED)

file(GLOB_RECURSE SOURCES CONFIGURE_DEPENDS native/*.cc)
add_library(martlet MODULE ${SOURCES})
target_link_libraries(martlet PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS martlet LIBRARY DESTINATION martlet/embeddings)
