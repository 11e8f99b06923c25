# The tests only compare llama.cpp's answers. So only its arithmetic is optimized, which halves the time of the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O0 -DNDEBUG")
foreach(library ggml-base ggml-cpu)
    cmake_language(EVAL CODE "cmake_language(DEFER DIRECTORY [[${CMAKE_SOURCE_DIR}]] CALL target_compile_options ${library} PRIVATE -O3)")
endforeach()
