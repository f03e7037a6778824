// What a rank's stand-in for CUDA tells the stand-in for NVML, which runs in another process.
#pragma once
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdio>
#include <string>

#include "stream.h"

constexpr int DEVICES = 4;

inline std::string temporary_folder() { return getenv("TMPDIR") ? getenv("TMPDIR") : P_tmpdir; }

// For each device, the time until which it works.
inline std::atomic<double>* works_until() {
  static auto* times = [] {
    int file = open((temporary_folder() + "/standin-load").c_str(), O_RDWR | O_CREAT, 0600);
    size_t size = DEVICES * sizeof(double);
    if (file < 0 || ftruncate(file, size)) abort();
    void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return (std::atomic<double>*)memory;
  }();
  return times;
}
