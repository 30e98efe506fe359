; Makes a list of BLAS calls, with the signature of a kernel so that the thread pool can share them out.
;
; `parameters` holds the routine's address and the number of calls. The fourth buffer holds 13 words for each
; call. In Fortran every argument is a pointer: a word is a byte offset times 4, plus the buffer that it is into.
; `openblas.py` fills in LIST_ITEMS and ARRAY_DATA.

define internal ptr @data(ptr %buffers, i64 %position) nounwind {
  %items.at = getelementptr i8, ptr %buffers, i64 LIST_ITEMS
  %items = load ptr, ptr %items.at
  %array.at = getelementptr ptr, ptr %items, i64 %position
  %array = load ptr, ptr %array.at
  %data.at = getelementptr i8, ptr %array, i64 ARRAY_DATA
  %data = load ptr, ptr %data.at
  ret ptr %data
}

define internal ptr @argument(ptr %buffers, i64 %call, i64 %position) nounwind {
  %table = call ptr @data(ptr %buffers, i64 3)
  %word.at = getelementptr [13 x i64], ptr %table, i64 %call, i64 %position
  %word = load i64, ptr %word.at
  %buffer = and i64 %word, 3
  %offset = ashr i64 %word, 2
  %data = call ptr @data(ptr %buffers, i64 %buffer)
  %argument = getelementptr i8, ptr %data, i64 %offset
  ret ptr %argument
}

define void @ext_calls(ptr %buffers, ptr %parameters, i64 %part, i64 %parts, i64 %thread) nounwind {
entry:
  %routine = load ptr, ptr %parameters
  %count.at = getelementptr i64, ptr %parameters, i64 1
  %count = load i64, ptr %count.at
  %before = mul i64 %count, %part
  %after = add i64 %before, %count
  %first = udiv i64 %before, %parts
  %stop = udiv i64 %after, %parts
  br label %test
test:
  %call = phi i64 [%first, %entry], [%next, %run]
  %more = icmp ult i64 %call, %stop
  br i1 %more, label %run, label %done
run:
  %a0 = call ptr @argument(ptr %buffers, i64 %call, i64 0)
  %a1 = call ptr @argument(ptr %buffers, i64 %call, i64 1)
  %a2 = call ptr @argument(ptr %buffers, i64 %call, i64 2)
  %a3 = call ptr @argument(ptr %buffers, i64 %call, i64 3)
  %a4 = call ptr @argument(ptr %buffers, i64 %call, i64 4)
  %a5 = call ptr @argument(ptr %buffers, i64 %call, i64 5)
  %a6 = call ptr @argument(ptr %buffers, i64 %call, i64 6)
  %a7 = call ptr @argument(ptr %buffers, i64 %call, i64 7)
  %a8 = call ptr @argument(ptr %buffers, i64 %call, i64 8)
  %a9 = call ptr @argument(ptr %buffers, i64 %call, i64 9)
  %a10 = call ptr @argument(ptr %buffers, i64 %call, i64 10)
  %a11 = call ptr @argument(ptr %buffers, i64 %call, i64 11)
  %a12 = call ptr @argument(ptr %buffers, i64 %call, i64 12)
  call void %routine(ptr %a0, ptr %a1, ptr %a2, ptr %a3, ptr %a4, ptr %a5, ptr %a6,
                     ptr %a7, ptr %a8, ptr %a9, ptr %a10, ptr %a11, ptr %a12)
  %next = add i64 %call, 1
  br label %test
done:
  ret void
}
