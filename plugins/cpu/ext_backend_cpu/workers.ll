; The thread pool. `workers.py` mirrors the two structures, and fills in PAUSE, REFETCH and DECLARE_PAUSE.
;
; A launch is cut into parts. Each thread of the team gets tickets for a run of them, so that it meets the same
; data from one launch to the next, and then takes what is left of the others'. The launching thread is number 0.
; A thread reads the job only while it holds a ticket, and the job cannot end until that part is done.
;
; Memory order, which Arm needs and x86 hides:
; - The job and its inputs: dealing tickets releases them, and claiming a ticket acquires them.
; - The results: each decrement of `pending` releases them, and the launcher acquires them when it reads 0.
; - From one launcher to the next: `busy` is a lock.
; - Sleeping: one side writes `asleep` and reads the word, and the other writes the word and reads `asleep`. One of
;   them sees the other's write only because all four are seq_cst.
; - The kernel's code: no load orders instruction fetches, so a thread drops what it has prefetched before the call.

%Pool = type {
  i64,  ; 0 busy: a launch owns the pool
  i64,  ; 1 pending: parts that are not done
  ptr,  ; 2 kernel
  ptr,  ; 3 buffers
  ptr,  ; 4 parameters
  i64,  ; 5 team: threads in this launch
  i64,  ; 6 each: parts for each of them
  ptr,  ; 7 acquire(lock, wait)
  ptr,  ; 8 release(lock)
  i64,  ; 9 spins before a thread sleeps
  ptr,  ; 10 yield()
  [5 x i64],
  [0 x %Worker]  ; 12
}
%Worker = type {
  i64,  ; 0 tickets; -1 ends the thread
  i64,  ; 1 asleep
  ptr,  ; 2 lock, which is held except while a wake-up is on its way
  ptr,  ; 3 pool
  i64,  ; 4 number
  [11 x i64]
}

DECLARE_PAUSE

define internal ptr @worker(ptr %pool, i64 %number) nounwind {
  %worker = getelementptr %Pool, ptr %pool, i64 0, i32 12, i64 %number
  ret ptr %worker
}

; Whoever clears `asleep` for another thread owes it one release.
define internal void @wake(ptr %pool, ptr %worker) nounwind {
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %awake = icmp eq i64 %was, 0
  br i1 %awake, label %done, label %signal
signal:
  %lock.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr %Pool, ptr %pool, i64 0, i32 8
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %done
done:
  ret void
}

; Spin, then sleep, until a word is zero or is not. Now and then the spinning offers the core to others,
; because it may be shared with the very thread that is awaited.
define internal void @await(ptr %pool, ptr %worker, ptr %word, i1 %zero) nounwind {
entry:
  %asleep = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %spins.at = getelementptr %Pool, ptr %pool, i64 0, i32 9
  %spins = load i64, ptr %spins.at
  br label %look
look:
  %iteration = phi i64 [0, %entry], [%next, %spin], [%next, %offer], [0, %sleep]
  %seen = load atomic i64, ptr %word acquire, align 8
  %seen.zero = icmp eq i64 %seen, 0
  %ready = icmp eq i1 %seen.zero, %zero
  br i1 %ready, label %done, label %spin
spin:
  PAUSE
  %next = add i64 %iteration, 1
  %beat = and i64 %next, 1023
  %early = icmp ne i64 %beat, 0
  br i1 %early, label %look, label %offer
offer:
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 10
  %yield = load ptr, ptr %yield.at
  call i32 %yield()
  %patient = icmp ult i64 %next, %spins
  br i1 %patient, label %look, label %announce
announce:
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %last = load atomic i64, ptr %word seq_cst, align 8
  %last.zero = icmp eq i64 %last, 0
  %late = icmp eq i1 %last.zero, %zero
  br i1 %late, label %retract, label %sleep
retract:
  %was = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %owed = icmp eq i64 %was, 0
  br i1 %owed, label %sleep, label %done
sleep:
  %lock.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %lock = load ptr, ptr %lock.at
  %acquire.at = getelementptr %Pool, ptr %pool, i64 0, i32 7
  %acquire = load ptr, ptr %acquire.at
  call i32 %acquire(ptr %lock, i32 1)
  br label %look
done:
  ret void
}

; Run parts until no worker has a ticket left.
define internal void @work(ptr %pool, i64 %me) nounwind {
entry:
  %pending = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %buffers.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %parameters.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %team.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %each.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %workers = load atomic i64, ptr %team.at monotonic, align 8
  br label %visit
visit:
  %step = phi i64 [0, %entry], [%next, %leave]
  %ahead = add i64 %me, %step
  %owner = urem i64 %ahead, %workers
  %tickets = call ptr @worker(ptr %pool, i64 %owner)
  br label %look
look:
  %left = load atomic i64, ptr %tickets monotonic, align 8
  %some = icmp sgt i64 %left, 0
  br i1 %some, label %claim, label %leave
claim:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr %tickets, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %run, label %look
run:
  %kernel = load ptr, ptr %kernel.at
  %buffers = load ptr, ptr %buffers.at
  %parameters = load ptr, ptr %parameters.at
  %team = load atomic i64, ptr %team.at monotonic, align 8
  %each = load i64, ptr %each.at
  %parts = mul i64 %team, %each
  %first = mul i64 %owner, %each
  %taken = sub i64 %each, %left
  %part = add i64 %first, %taken
  REFETCH
  call void %kernel(ptr %buffers, ptr %parameters, i64 %part, i64 %parts, i64 %me)
  %before = atomicrmw sub ptr %pending, i64 1 seq_cst
  %final = icmp eq i64 %before, 1
  br i1 %final, label %finish, label %look
finish:
  %launcher = call ptr @worker(ptr %pool, i64 0)
  call void @wake(ptr %pool, ptr %launcher)
  ret void
leave:
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, %workers
  br i1 %more, label %visit, label %done
done:
  ret void
}

; Give every worker of a team this many tickets.
define internal void @deal(ptr %pool, i64 %team, i64 %tickets) nounwind {
entry:
  br label %test
test:
  %number = phi i64 [1, %entry], [%next, %give]
  %more = icmp ult i64 %number, %team
  br i1 %more, label %give, label %done
give:
  %worker = call ptr @worker(ptr %pool, i64 %number)
  store atomic i64 %tickets, ptr %worker seq_cst, align 8
  call void @wake(ptr %pool, ptr %worker)
  %next = add i64 %number, 1
  br label %test
done:
  ret void
}

; The life of a worker.
define void @ext_serve(ptr %worker) nounwind {
entry:
  %pool.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %pool = load ptr, ptr %pool.at
  %me.at = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %me = load i64, ptr %me.at
  br label %idle
idle:
  call void @await(ptr %pool, ptr %worker, ptr %worker, i1 false)
  %tickets = load atomic i64, ptr %worker acquire, align 8
  %ended = icmp slt i64 %tickets, 0
  br i1 %ended, label %done, label %busy
busy:
  call void @work(ptr %pool, i64 %me)
  br label %idle
done:
  ret void
}

; Run a launch to its end. While another launch has the pool, this thread does it all.
define void @ext_parallel_for(ptr %pool, ptr %kernel, ptr %buffers, ptr %parameters, i64 %team, i64 %each) nounwind {
  %swap = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %together, label %alone
alone:
  call void %kernel(ptr %buffers, ptr %parameters, i64 0, i64 1, i64 0)
  ret void
together:
  %pending = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %kernel.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %buffers.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %parameters.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %team.at = getelementptr %Pool, ptr %pool, i64 0, i32 5
  %each.at = getelementptr %Pool, ptr %pool, i64 0, i32 6
  %parts = mul i64 %team, %each
  store atomic i64 %parts, ptr %pending monotonic, align 8
  store ptr %kernel, ptr %kernel.at
  store ptr %buffers, ptr %buffers.at
  store ptr %parameters, ptr %parameters.at
  store atomic i64 %team, ptr %team.at monotonic, align 8
  store i64 %each, ptr %each.at
  %worker = call ptr @worker(ptr %pool, i64 0)
  store atomic i64 %each, ptr %worker release, align 8
  call void @deal(ptr %pool, i64 %team, i64 %each)
  call void @work(ptr %pool, i64 0)
  call void @await(ptr %pool, ptr %worker, ptr %pending, i1 true)
  store atomic i64 0, ptr %pool release, align 8
  ret void
}

; Run launches in order. Each has a kernel, its buffers, its parameters and the parts that it is worth cutting into.
define void @ext_sequence(ptr %pool, ptr %launches, i64 %count, i64 %threads) nounwind {
entry:
  br label %test
test:
  %number = phi i64 [0, %entry], [%next, %alone], [%next, %together]
  %next = add i64 %number, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %read, label %done
read:
  %at = getelementptr {ptr, ptr, ptr, i64}, ptr %launches, i64 %number
  %launch = load {ptr, ptr, ptr, i64}, ptr %at
  %kernel = extractvalue {ptr, ptr, ptr, i64} %launch, 0
  %buffers = extractvalue {ptr, ptr, ptr, i64} %launch, 1
  %parameters = extractvalue {ptr, ptr, ptr, i64} %launch, 2
  %parts = extractvalue {ptr, ptr, ptr, i64} %launch, 3
  %few = icmp ult i64 %parts, %threads
  %team = select i1 %few, i64 %parts, i64 %threads
  %single = icmp eq i64 %team, 1
  br i1 %single, label %alone, label %together
alone:
  call void %kernel(ptr %buffers, ptr %parameters, i64 0, i64 1, i64 0)
  br label %test
together:
  %each = udiv i64 %parts, %team
  call void @ext_parallel_for(ptr %pool, ptr %kernel, ptr %buffers, ptr %parameters, i64 %team, i64 %each)
  br label %test
done:
  ret void
}

; End the workers and keep the pool busy for good. Returns 0, and does nothing, while a launch has it.
define i32 @ext_dismiss(ptr %pool, i64 %threads) nounwind {
  %swap = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %dismiss, label %refuse
dismiss:
  call void @deal(ptr %pool, i64 %threads, i64 -1)
  ret i32 1
refuse:
  ret i32 0
}
