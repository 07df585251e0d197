// Runs parallel loops from several callers on one pool, for the thread sanitizer to watch. Some
// tasks throw, and the pool sometimes can't take a helper.
#include <algorithm>
#include <cassert>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "threads.h"

namespace {

constexpr int kPoolThreads = 4, kCallers = 3, kLoops = 1000;

class Pool {
 public:
  Pool() {
    for (int i = 0; i < kPoolThreads; ++i) {
      threads_.emplace_back([this] {
        while (auto task = next()) task();
      });
    }
  }

  ~Pool() {
    for (int i = 0; i < kPoolThreads; ++i) schedule(nullptr);
    for (auto& thread : threads_) thread.join();
  }

  void schedule(std::function<void()> task) {
    std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    has_tasks_.notify_one();
  }

 private:
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    has_tasks_.wait(lock, [this] { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable has_tasks_;
  std::deque<std::function<void()>> tasks_;
  std::vector<std::thread> threads_;
};

void run_loops(Pool& pool) {
  for (int loop = 0; loop < kLoops; ++loop) {
    const bool tasks_throw = loop % 7 == 0, pool_is_full = loop % 11 == 0;
    bool was_refused = false, has_thrown = false;
    const jspec::Threads threads(kPoolThreads, [&](std::function<void()> task) {
      if ((was_refused = pool_is_full)) throw std::bad_alloc();
      pool.schedule(std::move(task));
    });
    std::vector<int> visits(1 + loop % 50);
    try {
      threads.for_each(visits.size(), 1 << 30, [&](int64_t i) {
        std::this_thread::yield();  // so that helpers get a turn on few cores
        ++visits[i];
        if (tasks_throw && i % 3 == 0) throw std::bad_alloc();
      });
    } catch (const std::bad_alloc&) {
      has_thrown = true;
    }
    assert(has_thrown == (tasks_throw || was_refused));
    assert(has_thrown || std::all_of(visits.begin(), visits.end(), [](int n) { return n == 1; }));
  }
}

}  // namespace

int main() {
  Pool pool;
  std::vector<std::thread> callers;
  for (int i = 0; i < kCallers; ++i) callers.emplace_back(run_loops, std::ref(pool));
  for (auto& caller : callers) caller.join();
}
